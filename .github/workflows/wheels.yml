name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    # The oldest glibc that torch supports, so the wheel goes wherever torch does.
    container: quay.io/pypa/manylinux_2_28_x86_64
    strategy:
      fail-fast: false
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
    steps:
      - uses: actions/checkout@v4
      # The first toolkit that knows Blackwell. A later one would need a newer driver.
      - name: Install nvcc 12.8
        run: |
          dnf config-manager --add-repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-nvcc-12-8 cuda-cudart-devel-12-8
      - name: Build the wheel
        env:
          CUDA_HOME: /usr/local/cuda-12.8
        run: make wheel PYTHON=/opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
      - name: Audit with it, without a compiler
        env:
          CXX: "false"
        run: |
          rm -rf build/torch
          .venv/bin/pip install --quiet dist/*.whl
          .venv/bin/gradaudit doctor
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
