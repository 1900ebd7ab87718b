#pragma once

// The table of ops: one row for each header of op functions. Models, readers and tests get their ops from here, and
// the build installs these headers.

#include "ops/activation/activation.h"
#include "ops/arithmetic/arithmetic.h"
#include "ops/batch_norm/batch_norm.h"
#include "ops/bias/bias.h"
#include "ops/cast/cast.h"
#include "ops/concat/concat.h"
#include "ops/conv/conv.h"
#include "ops/dropout/dropout.h"
#include "ops/flatten/flatten.h"
#include "ops/linear/linear.h"
#include "ops/loss/cross_entropy.h"
#include "ops/loss/losses.h"
#include "ops/lrn/lrn.h"
#include "ops/pool/pool.h"
#include "ops/reduce/reduce.h"
#include "ops/relu/relu.h"
#include "ops/scale/scale.h"
#include "ops/transpose/transpose.h"
