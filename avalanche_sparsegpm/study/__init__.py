"""Method comparison studies: from a study file to runs, result files, tables and figures."""
