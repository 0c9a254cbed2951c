"""The trainer that every learned method shares."""
