#pragma once

#include "tiling/search/trials.h"

namespace soybean {

/// Considers pipelines on a skeleton's devices, if there are no pins and plans are simulated.
///
/// The stages take the first cut, then the first two, and so on up to 32 stages. Each count is tried with up to three
/// numbers of micro-batches, and with and without the `spreadable_groups` spanning the stages. The three with the best
/// estimates are simulated, or all for a small model or while nothing fits.
///
/// Among unlike devices the fastest come first, since a later stage waits longer. But the first stage holds the most
/// micro-batches, so where memory is short, those with the most room for their speed are tried first too, as is the
/// listed order. The devices of one machine stay together.
///
/// A pipeline that is too large has its stages balanced again within their room (StageRoom), and is tried with
/// recomputation, and last with stages of equal parameters. One that fits and is near the best is tried with more
/// micro-batches under way, which hides slow transfers, and with more work in the earlier stages.
void try_pipelines(Trials& trials, const Plan& skeleton);

}  // namespace soybean
