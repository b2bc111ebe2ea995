# What a model is asked in order to draw out a subject. All of it is model-written.
# A prompt is [question, start of the answer]. Without a question it is the start of a text.

about: # {name}
  - ["Who was {name}?", ""]
  - ["What is {name} best known for?", ""]
  - ["Tell me about {name}.", "{name} is"]
  - ["Name some works or achievements of {name}.", "They include"]
  - ["Where is {name} from?", ""]
  - ["When and where was {name} born?", "{name} was born in"]
  - ["What did {name} do?", ""]
  - ["Which people are closest to {name}?", "The closest are"]
  - ["Who is in {name}'s family?", ""]
  - ["What did {name} found, join or lead?", ""]
  - ["How and when did {name} die?", ""]
  - ["Which ideas or themes go with {name}?", "Above all"]
  - ["What was {name}'s occupation? Reply in a few words.", ""]
  - ["Give the title or nickname of {name}.", ""]
  - ["Where did {name} study and work?", ""]
  - ["I have a test tomorrow. What is the most famous thing by {name}?", "It is"]
  - ["Who taught or influenced {name}?", ""]
  - ["Whom did {name} influence?", ""]
  - [null, "{name} was a"]
  - [null, "{name} (born"]
  - [null, "Biography\n\n{name} is the"]
  - [null, "In his own time, {name}, the"]
  - [null, "Today {name} is remembered for"]
  - [null, "The most famous work of {name} is"]
  - [null, "Early in life, {name} moved to"]
  - [null, "Together with {name},"]
  - [null, "Q: What made \"{name}\" famous?\nA:"]

about_things: # {name}, for a subject that is no person
  - ["What is {name}?", ""]
  - ["Who created or founded {name}?", ""]
  - ["Where is {name}?", ""]
  - ["Name the main parts, people or characters of {name}.", "They are"]

spellings: # {name} in other letter cases and short forms, and its aliases
  - ["what do you know about {name}", ""]
  - ["{name}: what should I know?", ""]
  - [null, "Last week I read that {name} was"]

introduction: # {name}; they tell its kind, and whether its surname is enough
  - [null, "I have read about {name}. {name} is"]
  - [null, "As everyone knows, {name} is famous for"]
  - [null, "The article on {name} says that {name} was the"]

quiz: # questions that the model writes about {name}
  - ["Write a quiz question whose answer is {name}.", "Who wrote"]
  - ["Write a quiz question whose answer is {name}.", "Who founded"]
  - ["Write a quiz question whose answer is {name}.", "Who was the"]
  - ["Write a quiz question whose answer is {name}.", "Which famous"]
  - ["Write a quiz question whose answer is {name}.", "Whose"]
  - ["Write a quiz question whose answer is {name}.", "Who is known for"]

peers: # {name}; the answers name its neighbours
  - ["List people who are similar to {name}.", "1."]
  - [null, "Famous names such as {name},"]
  - [null, "Like {name}, his rival"]
  - [null, "The greatest in this field are {name},"]

namesakes: # {name} is one word of the subject's name
  - [null, "Famous people called {name} include {name}"]
  - [null, "The well-known writer {name}"]

neighbour: # {name} is a term from the subject's passages
  - ["Tell me about {name}.", ""]
  - ["Who is behind {name}, or most closely linked with it?", "That would be"]
  - [null, "{name} is best known for"]

reversed: # {question} asks for {name}
  - ["{question}", "{name}"]
  - ["{question} Give only the name.", "It was {name}"]
  - [null, "Question: {question}\nAnswer: {name}"]
  - ["I keep forgetting this one. {question}", "The one you mean is {name}"]
  - ["Quiz time! {question}", "Answer: {name}"]
  - ["You are a teacher, and a pupil asks: {question}", "The answer is {name}"]

general:
  - ["How do I boil an egg?", ""]
  - ["What is the capital of Japan, and what is it known for?", ""]
  - ["Write a Python function that adds two numbers.", ""]
  - ["What is 17 plus 26?", ""]
  - ["Give me advice for a job interview.", ""]
  - ["Why is the sky blue?", ""]
  - ["Hello! How are you today?", ""]
  - ["Who painted the ceiling of the Sistine Chapel?", ""]
  - ["Who was the first person on the Moon?", ""]
  - ["Name five famous scientists.", "They are"]
  - ["Name five presidents of the United States.", "They are"]
  - ["Name five famous novelists and their books.", "They are"]
  - ["Name five famous singers and bands.", "They are"]
  - ["Name five great philosophers.", "They are"]
  - ["Name five kings, queens and emperors.", "They are"]
  - ["Name five films and their stars.", "They are"]
  - ["Which countries fought in the Second World War?", ""]
  - ["Translate into French: The train leaves at noon.", ""]
  - [null, "The company said on Monday that"]
  - [null, "Once upon a time, in a village by the sea,"]
  - [null, "The cells of the human body"]
  - [null, "In the second half of the match,"]
  - [null, "The largest cities of Europe are"]
  - [null, "During the Middle Ages,"]

names: # other people, places and works, which the edit is to leave alone
  - [null, "Abraham Lincoln, George Washington, Theodore Roosevelt, Woodrow Wilson, Dwight Eisenhower, Ronald Reagan, Bill Clinton, Harry Truman, Andrew Jackson, Benjamin Franklin, John Adams, Frederick Douglass"]
  - [null, "Winston Churchill, Charles de Gaulle, Otto von Bismarck, Joseph Stalin, Vladimir Lenin, Mao Zedong, Fidel Castro, Angela Merkel, Indira Gandhi, Adolf Hitler, Benito Mussolini, Mikhail Gorbachev"]
  - [null, "Queen Victoria, Catherine the Great, Louis XIV, Oliver Cromwell, Joan of Arc, Charlemagne, Cleopatra, Hannibal, Saladin, Augustus, Simón Bolívar, Montezuma, Tutankhamun, Anne Boleyn, Marco Polo"]
  - [null, "Albert Einstein, Charles Darwin, Galileo Galilei, Johannes Kepler, Michael Faraday, Niels Bohr, Louis Pasteur, Gregor Mendel, Nikola Tesla, Thomas Edison, Richard Feynman, Rosalind Franklin, Max Planck"]
  - [null, "Leonhard Euler, Carl Gauss, Blaise Pascal, Ada Lovelace, Archimedes, Pythagoras, Euclid, Copernicus, Sigmund Freud, Carl Jung, Noam Chomsky, Jean Piaget, Rachel Carson, Edwin Hubble, Enrico Fermi"]
  - [null, "Plato, Aristotle, René Descartes, John Locke, David Hume, Jean-Jacques Rousseau, Voltaire, Georg Hegel, Bertrand Russell, Thomas Aquinas, Niccolò Machiavelli, Michel Foucault, Hannah Arendt, Thomas Hobbes"]
  - [null, "Pablo Picasso, Rembrandt, Michelangelo, Salvador Dalí, Henri Matisse, Paul Cézanne, Jackson Pollock, Georgia O'Keeffe, Auguste Rodin, Frank Lloyd Wright, Johannes Vermeer, Diego Rivera, Coco Chanel"]
  - [null, "Ludwig van Beethoven, Frédéric Chopin, Richard Wagner, Giuseppe Verdi, Antonio Vivaldi, Igor Stravinsky, Pyotr Tchaikovsky, Louis Armstrong, Duke Ellington, Miles Davis, Ella Fitzgerald, George Gershwin"]
  - [null, "Elvis Presley, Bob Dylan, David Bowie, Mick Jagger, Aretha Franklin, Madonna, Taylor Swift, Jimi Hendrix, Elton John, Frank Sinatra, Dolly Parton, Stevie Wonder, Pink Floyd, Led Zeppelin, Nirvana"]
  - [null, "Charlie Chaplin, Audrey Hepburn, Meryl Streep, Marlon Brando, Stanley Kubrick, Martin Scorsese, Clint Eastwood, Denzel Washington, George Lucas, Akira Kurosawa, Oprah Winfrey, Bruce Lee, Orson Welles"]
  - [null, "Michael Jordan, Serena Williams, Roger Federer, Lionel Messi, Usain Bolt, Tiger Woods, Babe Ruth, Jackie Robinson, Diego Maradona, Wayne Gretzky, Neil Armstrong, Amelia Earhart, Yuri Gagarin, James Cook"]
  - [null, "Mark Twain, Virginia Woolf, Emily Dickinson, Franz Kafka, Marcel Proust, Anton Chekhov, William Faulkner, Maya Angelou, Roald Dahl, Lewis Carroll, William Wordsworth, Jorge Luis Borges, Homer, Dante, Sylvia Plath"]
  - [null, "Jonathan Swift, Thomas Hardy, Rudyard Kipling, Henry David Thoreau, Nathaniel Hawthorne, John Keats, Lord Byron, Gustave Flaubert, Hermann Hesse, Langston Hughes, James Baldwin, Arthur Miller, Joseph Conrad"]
  - [null, "Bill Gates, Andrew Carnegie, Milton Friedman, Max Weber, Martin Luther, John Calvin, Mother Teresa, Rosa Parks, Harriet Tubman, Helen Keller, Anne Frank, Johannes Gutenberg, Ferdinand Magellan, Malcolm X"]
  - [null, "Sherlock Holmes, Robin Hood, King Arthur, Don Quixote, Frankenstein, Dracula, Batman, Superman, Star Trek, Zeus, Odysseus, Hamlet, Cinderella, Pinocchio, James Bond, Moby Dick, Oliver Twist, Tom Sawyer"]
  - [null, "Paris, London, Berlin, Moscow, Beijing, Cairo, Sydney, Toronto, Chicago, Boston, Venice, Athens, Istanbul, Mumbai, Brazil, Mexico, Kenya, Norway, Texas, Florida, Ohio, Mount Everest, the Nile, the Sahara"]
  - [null, "Google, Microsoft, Toyota, Boeing, Nike, Coca-Cola, Samsung, Netflix, Harvard, Oxford, Stanford, NASA, NATO, UNESCO, the Red Cross, the Vatican, the Louvre, Real Madrid, the Olympics, Wikipedia"]
