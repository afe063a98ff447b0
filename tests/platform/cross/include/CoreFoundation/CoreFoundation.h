// The little that metal-cpp's headers need from a framework whose own headers come only with Xcode.
#pragma once

#include <TargetConditionals.h>
#include <dispatch/dispatch.h>

typedef double CFTimeInterval;
