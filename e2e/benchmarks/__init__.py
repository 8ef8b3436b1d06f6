"""`make bench`: each `bench_` module measures one part, and `report` prints the results."""
