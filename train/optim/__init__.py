"""How the weights change: parameter groups, Muon, the schedule, and the guard against bad steps."""
