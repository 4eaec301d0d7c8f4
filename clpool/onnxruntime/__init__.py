"""Builds the library that stands in for ONNX Runtime, and puts it beside an engine. Its source is in clients/."""
