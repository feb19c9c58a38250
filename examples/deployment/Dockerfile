# An image with torch, multiworld and the examples, and without a compiler. It has never been built.
#
# From the root of the checkout: docker build -t multiworld -f examples/deployment/Dockerfile .
ARG PYTHON_VERSION=3.12
ARG TORCH_VERSION=2.13.0

FROM quay.io/pypa/manylinux_2_28_x86_64 AS wheel
ARG PYTHON_VERSION
ARG TORCH_VERSION
COPY . /source
RUN make -C /source wheel PYTHON="python$PYTHON_VERSION" TORCHES="$TORCH_VERSION"

FROM python:$PYTHON_VERSION-slim
ARG TORCH_VERSION
RUN pip install --no-cache-dir "torch==$TORCH_VERSION" numpy
RUN --mount=from=wheel,source=/source/dist,target=/dist pip install --no-cache-dir /dist/*.whl
WORKDIR /app
COPY examples examples
CMD ["python", "examples/demo.py"]
