# From the root of the checkout: docker build -t multiworld -f examples/deployment/Dockerfile .
FROM python:3.12-bookworm
RUN pip install --no-cache-dir torch==2.13.0
WORKDIR /app
COPY . /source
RUN pip install --no-cache-dir /source && cp -r /source/examples .
