"""The solvers' compiled code, and the structs that it works on. It allocates nothing, and knows no `Task`.

Arrays on nodes are (entry, node), as in `stages`. Loops run along the scenarios of one step, a vector at a time.
"""
