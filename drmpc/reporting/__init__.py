"""Tables and plots. Computes nothing."""
