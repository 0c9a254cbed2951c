"""Bodies, motion and clothes: posed, dressed meshes."""
