"""Finds near-duplicate images: resized, recompressed, mirrored, rotated by quarter turns, padded or cropped.

Each image is reduced to greyscale `thumbnails` without uniform borders. An `index` of coarse `hashes` proposes a few
candidates for each query, and `alignment` accepts a candidate only if its fine detail agrees with the query's.
Images with identical pixels match by a digest, however little detail they have, unless they are uniform.

Every sum is over integers that its floating-point type represents exactly, so results are the same on every machine.
"""
