# For `treeserve serve`, and for the nodes of a Ray cluster. CUDA comes in PyTorch's wheels, and
# the host gives the driver.
FROM python:3.11-slim-bookworm

# Triton and PyTorch compile code at run time, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

# Not into a virtual environment: KubeRay may start Ray in a login shell, which resets PATH.
RUN --mount=type=bind,target=/source --mount=type=cache,target=/root/.cache \
    pip install uv \
    && uv --directory /source pip install --system --link-mode copy .

# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 1000 treeserve \
    && install -d -o treeserve -g treeserve /home/treeserve/.cache
USER 1000
WORKDIR /home/treeserve

# Some Kubernetes services mount the driver there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 8000
CMD ["treeserve", "serve", "--host", "0.0.0.0"]
