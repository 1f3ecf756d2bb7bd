// The trace: a line for each thing that the host asks of the device, in the order asked.
#include <cstdarg>
#include <mutex>

#include "dry.h"

static std::mutex lock;
static FILE *trace = nullptr;

void note(const char *format, ...) {
  std::lock_guard<std::mutex> hold(lock);
  if (!trace) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(trace, format, arguments);
  va_end(arguments);
  fputc('\n', trace);
}

// Closes the trace, and goes on at the end of the file `path` unless that is null.
API(dry_trace, const char *path) {
  std::lock_guard<std::mutex> hold(lock);
  if (trace) fclose(trace);
  trace = path ? fopen(path, "a") : nullptr;
  return 0;
}

API(dry_note, const char *line) {
  note("%s", line);
  return 0;
}
