"""Commands that train one run or several: `distill`, `run`, and the search for a student that meets a target."""
