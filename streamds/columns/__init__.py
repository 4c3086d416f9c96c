"""Rows held as columns, and the conversion of their values between Python and Arrow."""
