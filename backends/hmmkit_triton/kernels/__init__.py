"""Tables are `(step, state)`, and messages are logarithms, as in `hmmkit.sweeps`.

All the data, end to end, are cut into equal *chunks*. A program holds a few as its `LANES`, with
the states padded to the power of two `WIDTH`. Loops are `while`, which the interpreter can run too.
"""
