"""The Div-Market generator."""
