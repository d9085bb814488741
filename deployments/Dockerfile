# The image for rayservice.yaml: git archive HEAD | docker build -f deployments/Dockerfile -t IMAGE -
# The full Python image has the compilers that the C++ kernels and Triton need, and torch brings CUDA's libraries.
FROM python:3.11-bookworm
COPY . /forerun
RUN pip install --no-cache-dir --constraint /forerun/constraints.txt --editable /forerun

# Where some clusters mount the node's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN useradd --create-home --uid 1000 forerun
USER 1000
WORKDIR /home/forerun
