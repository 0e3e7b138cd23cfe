# One image for engines and drafters. From the repository's root:
#   docker build -f deploy/Dockerfile -t vllm-ssd .
FROM vllm/vllm-openai:v0.36.0
COPY pyproject.toml README.md LICENSE /opt/vllm-ssd/
COPY vllm_ssd /opt/vllm-ssd/vllm_ssd
COPY kernels /opt/vllm-ssd/kernels
RUN uv pip install --system /opt/vllm-ssd
