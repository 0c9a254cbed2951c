"""Device selection and hardware-specific optimizations."""
