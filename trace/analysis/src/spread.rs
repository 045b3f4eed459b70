//! How far a mean of a few steps can be trusted.

/// Of the mean. With a single value nothing is known of the spread, and it is taken as a tenth.
pub fn standard_error(values: impl ExactSizeIterator<Item = f64> + Clone) -> f64 {
    let count = values.len() as f64;
    let mean = values.clone().sum::<f64>() / count.max(1.0);
    if count < 2.0 {
        return mean.abs() / 10.0;
    }
    let squares: f64 = values.map(|value| (value - mean).powi(2)).sum();
    // A few values understate the spread, about as Student's t says.
    (squares / (count - 1.0) / count).sqrt() * (1.0 + 1.5 / (count - 1.0))
}
