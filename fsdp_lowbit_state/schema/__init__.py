"""What optimizer state consists of: algorithms, fields, groups, names, and the rules for them."""
