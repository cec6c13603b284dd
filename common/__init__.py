"""What every folder needs, without torch: files, the terminal, YAML and its schema, a
run's layout.
"""
