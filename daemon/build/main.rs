mod inject;

fn main() {
    inject::build();
}
