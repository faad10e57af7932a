"""Records NumPy by instrumenting the program's own modules. Arrays stay plain `ndarray`s.

Before NumPy is loaded: `survey` decides, `loader` compiles, `rewrite` and `outline` read the source, and the
rewritten code calls `gates`. Once it is loaded, `adapter` connects the gates to the `observer`, which picks out
the ops for `ops` to record.
"""
