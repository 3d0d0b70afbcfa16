"""Emission writes a scheduled nest as LLVM IR."""
