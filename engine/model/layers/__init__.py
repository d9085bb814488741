"""A file for each kind of layer, with its weights, its shard, its cache and its kernels."""
