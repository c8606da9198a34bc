"""The commands that write data for the stages, with a policy and a judge or a critic."""
