"""Further state: all that an optimizer keeps and that no adapter describes.

Note [Bundles]
A field with one value for each element, or a single number, is saved as it is, and every route can
reshard it. Everything else is described by a `Bundle`: a JSON tree, and the tensors that the tree
refers to. A bundle belongs to one shard. On the same layout, each shard gets its own bundle back.
On another layout the shards' bundles are merged: a DTensor is cut anew, a value that all shards
share is copied, and any other value is refused by name.
"""
