//! The choice of experts for each row.

/// For each expert, the rows sent to it (ascending) and their weights.
pub(crate) fn route<'a>(
    router: impl Iterator<Item = &'a [f32]>,
    chosen: usize,
    scales: &[f32],
) -> Vec<Share> {
    let mut shares = vec![Share::default(); scales.len()];
    let mut order: Vec<usize> = (0..scales.len()).collect();
    for (row, logits) in router.enumerate() {
        order.sort_unstable_by(|&a, &b| logits[b].total_cmp(&logits[a]).then(a.cmp(&b)));
        let weight = |expert: usize| libm::expf(logits[expert] - logits[order[0]]);
        let total: f32 = order[..chosen].iter().map(|&expert| weight(expert)).sum();
        for &expert in &order[..chosen] {
            shares[expert].rows.push(row as u32);
            shares[expert].weights.push(weight(expert) / total * scales[expert]);
        }
    }
    shares
}

#[derive(Clone, Default)]
pub(crate) struct Share {
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
}
