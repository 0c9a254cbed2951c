"""Infrastructure that is independent of re-identification and graphics."""
