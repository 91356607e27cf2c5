"""The compiled loops. They see arrays only, allocate nothing and release the GIL.

A stretch of time is cut into equal *lanes* that advance together, one per element of a SIMD
vector. Arrays are `(state, slot)`, and step `t` of lane `l` sits in slot `t * width + l`.
"""
