//! Reads what a capture says of an operator's arguments, in the notation of PyTorch's traces.

/// The items of a list such as `[[8,3],[]]` or `["float","[1, 1]"]`, without their quotes.
pub fn items(list: &str) -> Vec<&str> {
    let Some(inside) = (list.trim().strip_prefix('[')).and_then(|rest| rest.strip_suffix(']'))
    else {
        return Vec::new();
    };
    let mut depth = 0i32;
    let items = inside.split(|c| {
        depth += i32::from(matches!(c, '[' | '<')) - i32::from(matches!(c, ']' | '>'));
        c == ',' && depth == 0
    });
    let items = items.map(|item| item.trim().trim_matches('"'));
    items.filter(|_| !inside.is_empty()).collect()
}

/// The numbers of a list such as `[8,3]`. None if it is empty or holds anything else.
pub fn numbers(list: &str) -> Option<Vec<u64>> {
    let numbers: Option<Vec<_>> = items(list).iter().map(|item| item.parse().ok()).collect();
    numbers.filter(|numbers| !numbers.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_split_at_their_own_commas() {
        assert_eq!(items("[[8,3],[],null]"), ["[8,3]", "[]", "null"]);
        assert_eq!(
            items(r#"["","[1, 2]","long int"]"#),
            ["", "[1, 2]", "long int"]
        );
        assert_eq!(items("float32[8, 3]"), [""; 0]);
        assert_eq!(numbers("[1, 2]"), Some(vec![1, 2]));
        assert_eq!(
            [numbers("[]"), numbers("[[1]]"), numbers("[-1]")],
            [None, None, None]
        );
    }
}
