"""Walking motion and subjects from a user's copy of AMASS."""
