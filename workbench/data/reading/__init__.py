"""Files of any format as named columns."""
