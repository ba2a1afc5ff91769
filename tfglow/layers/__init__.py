"""The layers that options add from other papers. model.py has those of Glow itself."""
