"""Studies: many unlearning runs, compared on a Pareto frontier."""
