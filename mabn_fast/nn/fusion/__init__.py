"""Finds a chain (convolution, norm, addition, activation, pool) and runs it as one.

syntax.py       proves from a method's source that a layer's result has one reader
variants.py     makes the subclass in which such methods call `Steps`, with the help of source.py
steps.py        builds a chain at each call, from the modules as they then stand
layers.py       says which modules a chain may stand in for
chain.py        runs it
activations.py  knows the spellings of the activations that the kernels apply
"""
