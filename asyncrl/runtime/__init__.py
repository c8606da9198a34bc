"""What any long-running program needs: errors, files, processes and asyncio helpers. It knows nothing of RL."""
