"""Reading, and the stages that each document passes through on its own."""
