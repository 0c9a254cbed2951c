"""One mesh builder for each garment, accessory and head part."""
