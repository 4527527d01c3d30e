"""Error bars and bands, from the Gauss-Newton matrix or from several seeds."""
