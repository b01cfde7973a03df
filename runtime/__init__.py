"""Infrastructure for both stages: devices, processes, seeds, the workspace, errors and console output."""

import os

# onnxruntime uploads telemetry unless this is set before it is first imported. Its API call takes effect too late.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
