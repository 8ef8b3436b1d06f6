# Values for Node Feature Discovery's own chart.
worker:
  # GPU nodes are often tainted, and a node that NFD does not label gets no agent.
  tolerations:
    - operator: Exists
