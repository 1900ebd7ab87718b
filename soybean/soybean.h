#pragma once

// Trainer, its ops, and what an op of your own needs. docs/library.md says what in them stays compatible. It gains no
// new names that a program might have for itself: those are in soybean/session.h.

#include "engine/core/error.h"
#include "engine/core/parallel.h"
#include "engine/graph/graph.h"
#include "ops/activation/activation.h"
#include "ops/arithmetic/arithmetic.h"
#include "ops/batch_norm/batch_norm.h"
#include "ops/bias/bias.h"
#include "ops/concat/concat.h"
#include "ops/conv/conv.h"
#include "ops/dropout/dropout.h"
#include "ops/linear/linear.h"
#include "ops/lrn/lrn.h"
#include "ops/pool/pool.h"
#include "ops/relu/relu.h"
#include "ops/view/view.h"
#include "soybean/trainer.h"
