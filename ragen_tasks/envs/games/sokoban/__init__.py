"""Sokoban: its rules, level files, solver and generator."""
