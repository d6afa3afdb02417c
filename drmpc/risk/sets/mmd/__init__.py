"""The MMD ball, with one solver for each kind of support."""
