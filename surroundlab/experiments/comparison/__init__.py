"""The scoreboard: observers compared with published findings."""
