"""What differs between GPU makers, behind the protocols in `adapter` and `dialect`."""
