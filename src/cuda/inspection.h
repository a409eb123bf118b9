// Reads CUDA graphs. This header needs no CUDA: a build without it links absent.cpp.
#pragma once

#include <string>

#include "src/cuda/device_log.h"
#include "src/graph_map.h"

namespace gradaudit::cuda {

using Graph = void*;  // A cudaGraph_t, which may still be being captured.

GraphMap inspect(Graph graph);

// Null unless the stream is in a valid capture.
Graph graph_being_captured(Stream stream);

// CUDA's own DOT file, with every parameter.
void write_verbose_dump(Graph graph, const std::string& path);

}  // namespace gradaudit::cuda
