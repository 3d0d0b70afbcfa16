"""The JIT compiles LLVM IR, caches and links the code, and makes it callable from Python."""
