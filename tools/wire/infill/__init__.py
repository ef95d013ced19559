"""Speaks llama.cpp's /infill, with which editors complete the code at the cursor."""
